def report(run):
    raise SystemExit
