"""Why a step is slow."""
