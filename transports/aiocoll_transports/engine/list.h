/* Intrusive circular lists. A node that is in no list has a null `next`, as zeroed memory does. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct list {
    struct list *previous, *next;
} list_t;

#define container_of(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))

/* The body may remove `item`, but no other node. */
#define list_for_each(item, head, type, member)                                                              \
    for (type *item = list_item((head), (head)->next, type, member), *item##_next;                           \
         item && (item##_next = list_item((head), item->member.next, type, member), true); item = item##_next)

#define list_item(head, node, type, member) ((node) == (head) ? NULL : container_of(node, type, member))
#define list_first(head, type, member) list_item(head, (head)->next, type, member)

static inline void list_init(list_t *head) { head->previous = head->next = head; }

static inline bool list_is_empty(const list_t *head) { return head->next == head; }

static inline bool list_is_linked(const list_t *node) { return node->next; }

static inline void list_insert_after(list_t *place, list_t *node) {
    node->previous = place;
    node->next = place->next;
    place->next->previous = node;
    place->next = node;
}

static inline void list_append(list_t *head, list_t *node) { list_insert_after(head->previous, node); }

/* Does nothing to a node that is in no list. */
static inline void list_remove(list_t *node) {
    if (!node->next) return;
    node->previous->next = node->next;
    node->next->previous = node->previous;
    node->next = NULL;
}
