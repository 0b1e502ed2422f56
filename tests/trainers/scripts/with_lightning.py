"""Under plain `python`, Lightning starts its second rank itself. Each reports an option of the plugin's."""

import sys
from pathlib import Path

import lightning

from unickpt.live.restart import job


class Report(lightning.LightningModule):
    def predict_step(self, batch):
        Path(f"{sys.argv[1]}-{self.global_rank}").write_text(str(job.fallback))


trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False, enable_progress_bar=False)
trainer.predict(Report(), [0, 1])
