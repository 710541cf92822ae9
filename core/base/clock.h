/* Monotonic time. */
#pragma once

#include <stdint.h>
#include <time.h>

static inline uint64_t td_now_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

static inline uint64_t td_now_ms(void)
{
    return td_now_us() / 1000;
}

/* For pthread_cond_clockwait with CLOCK_MONOTONIC. */
static inline struct timespec td_deadline_in(uint64_t ms)
{
    uint64_t at = td_now_ms() + ms;
    return (struct timespec){(time_t)(at / 1000), (long)(at % 1000) * 1000000};
}
