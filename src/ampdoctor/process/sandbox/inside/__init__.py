"""The small program that stands between ampdoctor and the job. It starts quickly, on the standard library alone."""
