"""The only code that imports deepspeed or knows its private names. It detects features, not versions."""
