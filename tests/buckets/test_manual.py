from tests.support.manual import BUCKET_PAGE, follow


def test_the_examples_print_what_the_page_shows(bucket, tmp_path):
    follow(BUCKET_PAGE.read_text().replace("s3://my-bucket/", bucket / ""), tmp_path)
