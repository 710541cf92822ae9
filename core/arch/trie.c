#include "core/arch/trie.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_SPELLING_BYTES = 160 };

typedef struct adder {
    td_trie *trie;
    size_t (*respell)(char *text, size_t length);
    td_trie_end_fn *end;
    size_t row;
    char text[MAX_SPELLING_BYTES];
} adder;

/* Patterns are constants, so one that does not fit stops the first test that runs. */
static void require(bool fits)
{
    if (!fits)
        abort();
}

static void insert(const adder *a, size_t length)
{
    char text[MAX_SPELLING_BYTES + 2];
    memcpy(text, a->text, length);
    if (a->respell)
        length = a->respell(text, length);

    td_trie_node *nodes = a->trie->nodes;
    size_t at = 0;
    for (size_t i = 0; i < length; i++) {
        uint16_t *link = &nodes[at].child;
        while (*link && nodes[*link].letter != text[i])
            link = &nodes[*link].sibling;
        if (!*link) {
            require(++a->trie->last < a->trie->capacity);
            *link = (uint16_t)a->trie->last;
            nodes[*link].letter = text[i];
        }
        at = *link;
    }
    a->end(&nodes[at], a->row);
}

/* The ',' or '}' that ends this choice. */
static const char *end_of_choice(const char *at)
{
    for (int depth = 0; depth || (*at != ',' && *at != '}'); at++) {
        require(*at);
        depth += (*at == '{') - (*at == '}');
    }
    return at;
}

static void expand(adder *a, const char *at, size_t length)
{
    for (; *at && *at != '{'; at++) {
        while (*at == ',')
            at = end_of_choice(at + 1);
        if (*at != '}') {
            require(length < MAX_SPELLING_BYTES);
            a->text[length++] = *at;
        }
    }
    if (!*at)
        insert(a, length);
    for (; *at && *at != '}'; at = end_of_choice(at + 1))
        expand(a, at + 1, length);
}

void td_trie_add(td_trie *trie, const char *pattern, size_t respell(char *text, size_t length),
                 td_trie_end_fn *end, size_t row)
{
    expand(&(adder){trie, respell, end, row, ""}, pattern, 0);
}
