"""The detectors that `ObjectDetector` can build, behind one interface."""
