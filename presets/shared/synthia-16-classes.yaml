# DiGA's protocol: the pixels of the three classes that SYNTHIA lacks are no false positives.
classes.rename: {terrain: ignore, truck: ignore, train: ignore}
report.means_without: {13_classes: [wall, fence, pole]}
dpdb.feature_classes: [traffic light, traffic sign, person, rider, car, bus, motorcycle, bicycle]
