"""Why a job needs more memory than it should."""
