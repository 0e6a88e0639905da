# The short recipe on a ResNet-18: a smaller and faster model than that of `cpu`, and less accurate.
extends: base
