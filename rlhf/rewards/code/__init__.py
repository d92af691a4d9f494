"""`reward.fn=code`: running a response's program against its row's tests, in the sandbox."""
