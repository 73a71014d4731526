/* Intrusive hash tables. A zeroed table is empty, and adding never fails: without memory, chains grow. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct entry {
    struct entry *next;
    uint64_t key;
} entry_t;

typedef struct {
    entry_t **buckets; /* null while `only_bucket` serves */
    entry_t *only_bucket;
    size_t mask, count;
} table_t;

/* A bijection that spreads every bit over all. The constants are those of SplitMix64. */
static inline uint64_t mix(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

static inline entry_t **table_bucket(table_t *table, uint64_t key) {
    return table->buckets ? &table->buckets[mix(key) & table->mask] : &table->only_bucket;
}

/* The first entry with this key in a chain, from `entry` on. */
static inline entry_t *table_match(entry_t *entry, uint64_t key) {
    while (entry && entry->key != key) entry = entry->next;
    return entry;
}

static inline entry_t *table_find(table_t *table, uint64_t key) {
    return table_match(*table_bucket(table, key), key);
}

void table_add(table_t *table, entry_t *entry, uint64_t key);
void table_remove(table_t *table, entry_t *entry);
/* Empties the table, and returns its entries as one chain. */
entry_t *table_take_all(table_t *table);
