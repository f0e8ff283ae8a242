package pipeline

import (
	"sync"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage/members"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage/quota"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
)

// Shared is what the stages of all of a cluster's handlers keep, across reloads too. The zero value
// is ready.
type Shared struct {
	members members.History
	// ledgers has a *quota.Ledger for each namespace that a config has named.
	ledgers sync.Map
}

func (s *Shared) ledgerOf(ns keyspace.Namespace) *quota.Ledger {
	ledger, _ := s.ledgers.LoadOrStore(ns, new(quota.Ledger))
	return ledger.(*quota.Ledger)
}
