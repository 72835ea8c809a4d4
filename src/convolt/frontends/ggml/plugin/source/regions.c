#include "regions.h"

#include <stdlib.h>
#include <string.h>

#include "worker.h"

uint64_t region_changes;

static Region *regions;
// Writers share this, so that threads load a model side by side. A move to a file takes it alone.
static Lock writing = UNLOCKED;

static size_t granules_in(size_t size) { return (size + GRANULE - 1) / GRANULE; }

static void send_region(Region *region, Handle handle) {
    tell_worker((Request){.kind = MAP, .region = region->id, .amount = region->size}, handle);
    handle_was_sent(handle);
}

Region *new_region(size_t size) {
    Region *region = size < SIZE_MAX / 2 ? malloc(sizeof *region) : NULL;
    if (!region) return NULL;
    size_t granules = granules_in(size);
    *region = (Region){
        .next = regions, .id = ++region_changes, .size = size, .mapped_size = granules * (GRANULE + sizeof(uint64_t))};
    if (!(region->bytes = map_shared(region->mapped_size, region->id, &region->handle))) {
        free(region);
        return NULL;
    }
    region->write_counts = (uint64_t *)(region->bytes + granules * GRANULE);
    send_region(region, region->handle);
    return regions = region;
}

void free_region(Region *region, bool held_weights) {
    if (!region->is_inherited)
        tell_worker((Request){.kind = UNMAP, .region = region->id, .amount = held_weights}, NO_HANDLE);
    Region **link = &regions;
    while (*link != region) link = &(*link)->next;
    *link = region->next;
    region_changes++;
    unmap_shared(region->bytes, region->mapped_size);
    handle_is_unused(region->handle);
    free(region);
}

void write_region(Region *region, char *target, const void *source, uint8_t byte, size_t size) {
    if (!size || region->is_inherited) return;
    size_t offset = target - region->bytes, first = offset / GRANULE, end = granules_in(offset + size);
    lock_shared(&writing);
    bool is_new = size >= GRANULE && !__atomic_load_n(&region->write_counts[(first + end) / 2], __ATOMIC_RELAXED);
    if (is_new) prepare_pages(target, size);
    source ? memcpy(target, source, size) : memset(target, byte, size);
    for (size_t i = first; i < end; i++) __atomic_fetch_add(&region->write_counts[i], 1, __ATOMIC_RELAXED);
    unlock_shared(&writing);
    if (is_new) nudge_worker();
}

uint64_t count_writes(const Region *region, size_t offset, size_t size) {
    uint64_t sum = 0;
    for (size_t i = offset / GRANULE; i < granules_in(offset + size); i++) sum += region->write_counts[i];
    return sum;
}

#ifndef _WIN32
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

// The file takes the memory's place at the same address, so readers need not know.
static bool move_to_file(Region *region, uint64_t writes, Handle file) {
    lock(&writing);
    bool is_moved = count_writes(region, 0, region->size) == writes &&
                    mmap(region->bytes, region->mapped_size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) !=
                        MAP_FAILED;
    unlock(&writing);
    return is_moved;
}

static void *take_offers(void *unused) {
    Offer offer;
    for (Handle file; (file = receive_offer(&offer, sizeof offer)) != NO_HANDLE;) {
        lock(&conversation);
        Region *region = regions;
        while (region && region->id != offer.region) region = region->next;
        if (region && move_to_file(region, offer.writes, file))
            send_region(region, file);
        else
            close(file);
        unlock(&conversation);
    }
    return unused;
}

void accept_offers(void) {
    // The program's signals belong to its own threads.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    if (!pthread_create(&thread, NULL, take_offers, NULL)) pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void disown_regions(void) {
    writing = (Lock)UNLOCKED;
    region_changes++;
    for (Region *region = regions; region; region = region->next) region->is_inherited = true;
}
#endif
