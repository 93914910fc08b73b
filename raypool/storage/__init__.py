"""Files on a disk or in a bucket, and the formats that raypool stores there."""
