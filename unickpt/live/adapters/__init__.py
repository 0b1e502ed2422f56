"""What a load needs to know of each kind of job."""
