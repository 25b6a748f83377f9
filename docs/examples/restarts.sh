#!/bin/sh
# If a rank dies, torchrun starts all of them again, and they resume:  sh restarts.sh --config mocov2 /data/imagenet
exec torchrun --nproc-per-node "${PROCESSES:-gpu}" --max-restarts 3 --master-port "${PORT:-29500}" main_moco.py "$@"
