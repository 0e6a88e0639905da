path: ../datasets/streets
train: images/train
names:
  0: car
  1: road
