# Every key's default is in its settings class. An algorithm is chosen with `algorithm=NAME`.
{}
