def squash(x):
    return x / 2
