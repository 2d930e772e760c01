def platform():
    return "timed_platform.TimedPlatform"
