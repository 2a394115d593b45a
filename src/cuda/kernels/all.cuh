// Every kernel. It needs hardware.cuh, or a stand-in for it.
#pragma once

#include "cuda/kernels/anchors.cuh"
#include "cuda/kernels/attention.cuh"
#include "cuda/kernels/fast_prefill.cuh"
#include "cuda/kernels/finish.cuh"
#include "cuda/kernels/ops.cuh"
#include "cuda/kernels/transfer.cuh"
#include "cuda/kernels/tuned_decode.cuh"
