# The shifts of `python -m benchmarks.accuracy`. Paths are relative to its --data, or absolute.
# A held-out shift is not part of the mean.
day-dusk: {title: CamVid day to dusk, source: camvid_day, target: camvid_dusk}
kitti-camvid: {title: KITTI to CamVid, source: kitti, target: camvid_day}
camvid-kitti: {title: CamVid to KITTI, source: camvid_day, target: kitti}
hrf-chase: {title: HRF to CHASE_DB1, source: hrf, target: chase_db1}
idda-camvid: {title: IDDA to CamVid, source: idda, target: camvid_day}
kvasir-cvc: {title: Kvasir to CVC, source: kvasir, target: cvc, held_out: true}
