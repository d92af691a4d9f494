"""How far this process has come in its present call. The heartbeat reports it to the controller."""

share = 0.0
