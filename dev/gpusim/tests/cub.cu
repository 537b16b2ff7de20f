// NVIDIA's own reductions, scans and sorts must agree with the standard library's.
#include <thrust/device_vector.h>
#include <thrust/reduce.h>
#include <thrust/scan.h>
#include <thrust/sort.h>

#include <algorithm>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <numeric>
#include <string>

#include "common.cuh"

constexpr int BLOCKS = 5, THREADS = 160, ITEMS = 4, TILE = THREADS * ITEMS;

template <typename T, cub::BlockReduceAlgorithm REDUCE, cub::BlockScanAlgorithm SCAN>
__global__ void reduce_scan_sort(T* sums, T* scanned, T* sorted, const T* in) {
    using Reduce = cub::BlockReduce<T, THREADS, REDUCE>;
    using Scan = cub::BlockScan<T, THREADS, SCAN>;
    using Sort = cub::BlockRadixSort<T, THREADS, ITEMS>;
    __shared__ union {
        typename Reduce::TempStorage reduce;
        typename Scan::TempStorage scan;
        typename Sort::TempStorage sort;
    } storage;
    T items[ITEMS], prefixes[ITEMS];
    int first = blockIdx.x * TILE + threadIdx.x * ITEMS;
    for (int i = 0; i < ITEMS; i++) items[i] = in[first + i];
    T sum = Reduce(storage.reduce).Sum(items);
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
    __syncthreads();
    Scan(storage.scan).InclusiveSum(items, prefixes);
    __syncthreads();
    Sort(storage.sort).Sort(items);
    for (int i = 0; i < ITEMS; i++) scanned[first + i] = prefixes[i], sorted[first + i] = items[i];
}

template <typename T, cub::BlockReduceAlgorithm REDUCE, cub::BlockScanAlgorithm SCAN>
void check_blocks(const char* name) {
    auto in = whole_numbers<T>(BLOCKS * TILE, 10000), scanned = in, sorted = in;
    std::vector<T> sums;
    for (int at = 0; at < BLOCKS * TILE; at += TILE) {
        std::partial_sum(&in[at], &in[at] + TILE, &scanned[at]);
        std::sort(&sorted[at], &sorted[at] + TILE);
        sums.push_back(scanned[at + TILE - 1]);
    }
    T *a = unwritten<T>(BLOCKS), *b = unwritten<T>(in.size()), *c = unwritten<T>(in.size());
    reduce_scan_sort<T, REDUCE, SCAN><<<BLOCKS, THREADS>>>(a, b, c, to_device(in));
    EXPECT(to_host(a, BLOCKS) == sums);
    EXPECT(to_host(b, in.size()) == scanned);
    EXPECT(to_host(c, in.size()) == sorted);
    printf("%s\n", name);
}

// In the scan and the sort, blocks wait for the results of earlier blocks.
void check_device() {
    auto in = whole_numbers<int>(50001, 10000), expected = in;
    thrust::device_vector<int> values = in, scanned(in.size());
    EXPECT(thrust::reduce(values.begin(), values.end()) == std::accumulate(in.begin(), in.end(), 0));
    thrust::inclusive_scan(values.begin(), values.end(), scanned.begin());
    std::partial_sum(in.begin(), in.end(), expected.begin());
    EXPECT(to_host(scanned.data().get(), in.size()) == expected);
    thrust::sort(values.begin(), values.end());
    std::sort(in.begin(), in.end());
    EXPECT(to_host(values.data().get(), in.size()) == in);
    printf("thrust\n");
}

struct Before {
    __device__ bool operator()(int a, int b) const { return a < b; }
};

// A comparison of one's own gets the merge sort, which loads one key past a tile's end and then does not use it.
void check_merge_sort() {
    auto in = whole_numbers<int>(5001, 10000);
    thrust::device_vector<int> values = in;
    thrust::sort(values.begin(), values.end(), Before());
    std::sort(in.begin(), in.end());
    EXPECT(to_host(values.data().get(), in.size()) == in);
    printf("merged\n");
}

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): a throw should fail the test
    if (argc > 1) return std::string(argv[1]) == "merge sort" ? check_merge_sort() : check_device(), 0;
    check_blocks<int, cub::BLOCK_REDUCE_WARP_REDUCTIONS, cub::BLOCK_SCAN_WARP_SCANS>("int");
    check_blocks<float, cub::BLOCK_REDUCE_RAKING, cub::BLOCK_SCAN_RAKING>("float");
    check_blocks<double, cub::BLOCK_REDUCE_WARP_REDUCTIONS, cub::BLOCK_SCAN_RAKING_MEMOIZE>("double");
}
