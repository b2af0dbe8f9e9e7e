"""What each command does, as stages that pass values on."""
