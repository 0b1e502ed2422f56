"""Has the Trainer and accelerate resume from a folder that any of their back ends saved."""
