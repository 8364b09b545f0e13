def shade(pixels):
    return pixels
