"""DeepSpeed's universal format, as unickpt and `ds_to_universal` write it."""
