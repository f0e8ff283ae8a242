package pipeline

import (
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage/audit"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage/count"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage/floor"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage/leases"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage/limit"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage/login"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage/measure"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage/members"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage/move"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage/names"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage/namespace"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage/outlast"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage/policy"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage/quota"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage/reads"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage/receive"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage/relogin"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage/serving"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage/streams"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage/tenancy"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/leaseid"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
)

// stages lists the stages in the order in which a call meets them. It then goes to etcd.
func stages(c *cluster.Cluster, shared *Shared, o Options) []call.Stage {
	namespaced, audited := o.Namespace != "", o.AuditLog != nil
	asCaller := c.Upstream.Callers()
	took := func(method string, d time.Duration) { c.Meters.Calls.WithLabelValues(method).Observe(d.Seconds()) }

	return []call.Stage{
		// Who calls, and what for.
		count.New(count.Options{
			Clients: &c.Clients, Tokens: c.Auth, Reserves: c.Upstream.Reserves,
			NameFirst: o.Limited || audited, Named: o.Named, Finished: o.Finished,
		}),
		move.Stage{Handler: o.Moving, LostFor: c.Upstream.LostFor},
		when(namespaced, namespace.Stage{Prefix: o.Namespace, Leases: leaseid.SpaceOf(o.Namespace)}),
		when(audited, audit.Log{To: o.AuditLog, All: o.AuditAll}),
		receive.NoLoop{Looped: c.Upstream.Looped},
		receive.Read{},
		when(o.LimitsUsers || audited, &names.Stage{
			Clients: &c.Clients, Named: o.Named, Attach: o.Advertise != nil, AsCaller: pb.NewAuthClient(asCaller), Auth: c.Upstream.Auth,
		}),
		login.Stage{Logins: &c.Clients.Logins, Named: o.Named},
		login.Retry{},

		// Whether it may.
		when(o.Limited, &limit.Stage{Clients: &c.Clients, InUse: c.Leases.InUse, Mirrored: c.Mirror.LatestRow, AsCaller: asCaller}),
		receive.Decode{},
		when(namespaced, policy.Confined{}),
		when(o.ReadOnly, policy.ReadOnly{}),
		serving.Stage{Fault: c.Fault, Draining: o.Draining, RequireLeader: c.Upstream.RequireLeader},
		when(namespaced, &tenancy.Stage{
			AsCaller: pb.NewLeaseClient(asCaller), AsProxy: pb.NewLeaseClient(c.Upstream.Own()),
			Try: c.Auth.Try, LeasesOutside: c.Mirror.LeasesOutside,
		}),
		when(o.Quota > 0, quota.Stage{Limit: o.Quota, Ledger: shared.ledgerOf(o.Namespace), Mirror: c.Mirror, Try: c.Auth.Try}),

		// What comes of it.
		when(audited || o.Quota > 0, outlast.Stage{}),
		when(audited, audit.Witness[*mirror.Store]{Mirror: c.Mirror}),
		measure.Stage{Heat: &c.Clients.Heat, Took: took, Wrote: c.Meters.Wrote},
		leases.Stage{Service: c.Leases},
		floor.Stage{Mirror: c.Mirror, ForgetRights: c.Auth.Forget},

		// Who answers.
		relogin.Stage{State: &shared.logins, Etcd: c.Upstream, Reuse: o.LoginReuse},
		when(o.Limited, limit.Guesses{}),
		when(o.Advertise != nil, members.Advertise{URLs: o.Advertise, History: &shared.members}),
		members.Rounds{Upstream: c.Upstream, History: &shared.members},
		members.Turns{Upstream: c.Upstream, History: &shared.members, Log: o.Log},
		when(o.MirrorReads, &reads.Stage[mirror.View]{
			Mirror: c.Mirror, Rights: c.Auth, Upstream: c.Upstream, Fault: c.Fault, StaleFor: o.StaleReads,
		}),
		&streams.Stage{
			Upstream: c.Upstream, Max: o.MaxStreams, Open: o.Streams,
			Watch: c.Watches.Watch, WatchOptions: o.Watches, KeepAlive: c.Leases.KeepAlive,
		},
	}
}

// when leaves out a stage whose option is off.
func when(on bool, stage call.Stage) call.Stage {
	if on {
		return stage
	}
	return nil
}

// Shared is what the stages of all of a cluster's handlers keep, across reloads too. The zero value
// is ready.
type Shared struct {
	members members.History
	logins  relogin.State
	// ledgers has a *quota.Ledger for each namespace that a config has named.
	ledgers sync.Map
}

func (s *Shared) ledgerOf(ns keyspace.Namespace) *quota.Ledger {
	ledger, _ := s.ledgers.LoadOrStore(ns, new(quota.Ledger))
	return ledger.(*quota.Ledger)
}
