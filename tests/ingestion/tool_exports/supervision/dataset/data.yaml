nc: 2
names: [car, road]
