// A quick 128-bit hash for structs. It is NH, as in UMAC: each pair of words, plus constants, is multiplied.
#pragma once

#include <string.h>

#include "protocol.h"

static inline uint64_t scrambled(uint64_t x) {
    x = (x + 1) * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

// `size` is a constant multiple of 16, so that the loop unrolls and its constants fold.
__attribute__((always_inline)) static inline Key hash_of(const void *bytes, size_t size) {
    unsigned __int128 sum = 0;
#pragma clang loop unroll(full)
    for (size_t i = 0; i < size / 8; i += 2) {
        uint64_t words[2];
        memcpy(words, (const char *)bytes + 8 * i, sizeof words);
        sum += (unsigned __int128)(words[0] + scrambled(i)) * (words[1] + scrambled(i + 1));
    }
    return (Key){sum, sum >> 64};
}

// The key of a sequence, from that of its start and that of its next item.
static inline Key extended(Key key, Key item) {
    uint64_t low = scrambled(key.low ^ item.low), high = scrambled(key.high ^ item.high);
    return (Key){low + high, low + 2 * high};
}

static inline bool are_equal(Key a, Key b) { return a.low == b.low && a.high == b.high; }
