import mechmask as mm


def report(run):
    return mm.views.overview(run)
