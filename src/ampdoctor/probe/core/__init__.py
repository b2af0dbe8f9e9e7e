"""The probe's work that is the same in every framework. Nothing here imports one."""
