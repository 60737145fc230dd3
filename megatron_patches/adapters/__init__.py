"""What ties each kind of trainer to the runtime."""
