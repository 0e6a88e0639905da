# sh install-torch.sh ENVIRONMENT cuda|cpu
set -eu
case "$2" in
    cuda) index="" ;;
    cpu) index="--index-url=https://download.pytorch.org/whl/cpu" ;;
    *) echo "TORCH is $2; it must be cuda or cpu" >&2 && exit 1 ;;
esac
constraints="$(dirname "$0")/constraints.txt"
# The CPU index lacks the pinned versions of torch's own dependencies; the next step adds those.
"$1/bin/pip" install --no-cache-dir ${index:+--no-deps "$index"} --constraint "$constraints" torch torchvision
