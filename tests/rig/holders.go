package rig

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"
)

const (
	holdersPerConnection = 50
	holdersStarting      = 100
)

// Holders are clients that each keep one lease alive, with clientv3's own code and a stream of their own.
type Holders struct {
	tb   TB
	ids  []clientv3.LeaseID
	lost []atomic.Bool
}

// StartHolders returns once each of n holders has its lease. One that could get none counts as Lost.
func StartHolders(tb TB, addr string, n int, ttl time.Duration) *Holders {
	tb.Helper()
	h := &Holders{tb: tb, ids: make([]clientv3.LeaseID, n), lost: make([]atomic.Bool, n)}
	clients := make([]*clientv3.Client, 1+n/holdersPerConnection)
	for i := range clients {
		clients[i] = Client(tb, addr)
	}
	ctx, stop := context.WithCancel(context.Background())
	var holding sync.WaitGroup
	tb.Cleanup(func() { stop(); holding.Wait() })

	starting, started := errgroup.WithContext(ctx)
	starting.SetLimit(holdersStarting)
	for i := range n {
		starting.Go(func() error {
			client := clients[i/holdersPerConnection]
			// A holder waits for its first reply as long as for any other.
			leases := clientv3.NewLeaseFromLeaseClient(pb.NewLeaseClient(client.ActiveConnection()), client, ttl)
			brief, cancel := context.WithTimeout(started, patience)
			defer cancel()
			granted, err := leases.Grant(brief, int64(ttl/time.Second))
			if err != nil {
				return errors.Join(err, leases.Close())
			}
			h.ids[i] = granted.ID
			replies, err := leases.KeepAlive(ctx, granted.ID)
			if err != nil {
				return err
			}
			holding.Go(func() {
				defer leases.Close()
				for range replies {
					continue
				}
				h.lost[i].Store(true)
			})
			return nil
		})
	}
	if err := starting.Wait(); err != nil {
		tb.Logf("a holder got no lease: %v", err)
	}
	return h
}

// Lost counts the leases that their holders have given up, or that member no longer has.
func (h *Holders) Lost(member *Etcd) (lost int) {
	h.tb.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	list, err := member.Client().Leases(ctx)
	if err != nil {
		h.tb.Fatalf("listing leases: %v", err)
	}
	alive := map[clientv3.LeaseID]bool{}
	for _, lease := range list.Leases {
		alive[lease.ID] = true
	}
	for i, id := range h.ids {
		if h.lost[i].Load() || !alive[id] {
			lost++
		}
	}
	return lost
}
