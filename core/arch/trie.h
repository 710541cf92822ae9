/* Many fixed patterns, matched at once. A trie lives in static storage and is filled only once. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct td_trie_node {
    uint16_t child, sibling; /* 0 for none, since no node points to the root */
    uint16_t value;          /* set by the trie's user; 0 where no pattern ends */
    char letter;
} td_trie_node;

typedef struct td_trie {
    td_trie_node *nodes;
    size_t capacity, last;
} td_trie;

/* Called with the node at which one spelling of a pattern ends. */
typedef void td_trie_end_fn(td_trie_node *node, size_t row);

/* Adds every spelling of the pattern, in which "{a,b}" means a or b, and may nest. `respell` may
 * change a spelling in place, lengthening it by at most two, and returns its length. */
void td_trie_add(td_trie *trie, const char *pattern, size_t respell(char *text, size_t length),
                 td_trie_end_fn *end, size_t row);

/* 0 when no pattern goes on with this letter. */
static inline size_t td_trie_step(const td_trie_node *nodes, size_t from, char letter)
{
    size_t at = nodes[from].child;
    /* A pattern's nodes are mostly consecutive. Trying the next one first saves a load. */
    if (at == from + 1 && nodes[from + 1].letter == letter)
        return from + 1;
    while (at && nodes[at].letter != letter)
        at = nodes[at].sibling;
    return at;
}
