"""What all object stores have in common: requests are slow and cost money, so they are few and many run at once."""
