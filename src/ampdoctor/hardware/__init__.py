"""What each device can do, and the known defects of devices and builds."""
