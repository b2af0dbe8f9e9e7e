"""`ampdoctor watch`: follows the real job, and explains its first value that is not finite."""
