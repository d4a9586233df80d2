#!/bin/sh
# What `image verify` runs inside the image. The first argument names the check.
set -e
cd "$(dirname "$0")"

tools() {
    for tool; do "$tool" --version >/dev/null; done
}

on_loader_path() {
    PATH=$PATH:/sbin ldconfig -p
    IFS=:
    for folder in $LD_LIBRARY_PATH; do ls -d "$folder"/* 2>/dev/null || true; done
}

driver() {
    if on_loader_path | grep -E '/(libcuda|libnvidia-ml)\.so|/stubs/'; then
        echo "is on the loader's path"
        exit 1
    fi
    if [ "$NVIDIA_VISIBLE_DEVICES" = all ]; then
        echo NVIDIA_VISIBLE_DEVICES is all
        exit 1
    fi
}

libraries() {
    for library in /usr/local/cuda/lib64/lib*.so.*; do
        if ldd "$library" 2>&1 | grep 'not found' | grep -v -e 'libcuda\.so' -e libnvidia-; then
            echo "for $library"
            exit 1
        fi
    done
    python probe.py --find-runtime
}

compile() {
    if [ "$1" = cuda ]; then
        set --
        for arch in $(echo "$TORCH_CUDA_ARCH_LIST" | sed 's/+PTX//g; s/\.//g; s/;/ /g'); do
            set -- "$@" "-gencode=arch=compute_$arch,code=sm_$arch"
        done
        nvcc --shared -Xcompiler=-fPIC --threads 0 "$@" "-gencode=arch=compute_$arch,code=compute_$arch" \
            probe.cu -o libprobe.so
    else
        g++ -shared -fPIC -x c++ probe.cu -o libprobe.so
    fi
    python probe.py --load
}

"$@"
