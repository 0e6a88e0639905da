# DiGA alone, for any small dataset on a laptop.
extends: cpu-paper
rounds: {}
diga.enabled: true
final.choose: infomax
