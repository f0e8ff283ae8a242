package moving

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// Drain moves some connections before a delay has passed. None goes in the first third, in which the
// balancer has to notice, or it would send them straight back.
func Drain(delay time.Duration, concerns func(*Connection) bool) {
	quiet, last := delay/3, delay*9/10
	contain.After(quiet, func() {
		for c := range All() {
			if concerns(c) {
				contain.After(rand.N(last-quiet+1), c.Move)
			}
		}
	})
}

// LimitAge moves each of some connections when it is between 0.75 and 1.25 times as old as age, until
// ctx ends. Those that are older already go within a quarter of that time.
func LimitAge(ctx context.Context, age time.Duration, concerns func(*Connection) bool) {
	period := age / 4
	for ok := true; ok; ok = wake.Sleep(ctx, period) {
		for c := range All() {
			if time.Since(c.openedAt) < age-period || !concerns(c) {
				continue
			}
			contain.After(rand.N(period), func() {
				if ctx.Err() == nil {
					c.Move()
				}
			})
		}
	}
}
