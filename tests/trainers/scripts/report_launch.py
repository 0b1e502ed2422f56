"""Says how it was started."""

import json
import os
import sys

was_imported = "deepspeed" in sys.modules

import deepspeed  # noqa: E402

method = deepspeed.PipelineEngine.load_checkpoint
report = {"argv": sys.argv, "path": sys.path[0], "early": was_imported, "loader": method.__code__.co_filename}
if __name__ == "__main__":
    with open(os.path.join(sys.argv[-1], f"{os.environ.get('RANK', 0)}.json"), "w") as file:
        json.dump(report, file)
