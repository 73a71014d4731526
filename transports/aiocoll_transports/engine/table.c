#include "table.h"

#include <stdlib.h>

enum { LONGEST_SINGLE_CHAIN = 4, FEWEST_BUCKETS = 16 };

static void insert(table_t *table, entry_t *entry) {
    entry_t **bucket = table_bucket(table, entry->key);
    entry->next = *bucket;
    *bucket = entry;
    table->count++;
}

static void grow(table_t *table) {
    size_t size = table->buckets ? 4 * (table->mask + 1) : FEWEST_BUCKETS;
    entry_t **buckets = calloc(size, sizeof *buckets);
    if (!buckets) return;
    entry_t *entry = table_take_all(table);
    table->buckets = buckets;
    table->mask = size - 1;
    for (entry_t *next; entry; entry = next) {
        next = entry->next;
        insert(table, entry);
    }
}

void table_add(table_t *table, entry_t *entry, uint64_t key) {
    if (table->count >= (table->buckets ? table->mask + 1 : LONGEST_SINGLE_CHAIN)) grow(table);
    entry->key = key;
    insert(table, entry);
}

void table_remove(table_t *table, entry_t *entry) {
    entry_t **place = table_bucket(table, entry->key);
    while (*place != entry) place = &(*place)->next;
    *place = entry->next;
    if (!--table->count && table->buckets) {
        free(table->buckets);
        *table = (table_t){0};
    }
}

entry_t *table_take_all(table_t *table) {
    entry_t *all = table->only_bucket;
    for (size_t index = 0; table->buckets && index <= table->mask; index++) {
        for (entry_t *entry = table->buckets[index], *next; entry; entry = next) {
            next = entry->next;
            entry->next = all;
            all = entry;
        }
    }
    free(table->buckets);
    *table = (table_t){0};
    return all;
}
