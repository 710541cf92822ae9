/* The thread that keeps time: it cuts late clients, frees the turns of stalled ones, and feeds
 * systemd's watchdog. It takes the locks that every request needs, so a deadlock starves the dog. A
 * hung disk does not, since a restart would not cure it. */
#pragma once

#include "server/http/request.h"

typedef struct td_keeper td_keeper;

td_status td_keeper_start(td_keeper **keeper, td_service *service, td_error *err);
void td_keeper_stop(td_keeper *keeper);
