"""The store for s3://, on boto3."""
