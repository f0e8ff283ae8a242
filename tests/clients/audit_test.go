package clients

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// An audited world writes the audit log to a file of its own.
type audited struct {
	*world
	rig.AuditLog
}

func startAudited(t *testing.T, handler string, users ...string) audited {
	log, option := rig.NewAuditLog(t)
	return audited{start(t, rig.ProxyOptions{Handler: handler, Global: option}, nil, users...), log}
}

// blamedFor is the manual's query.
func (a audited) blamedFor(key string) []rig.AuditEntry {
	return slices.DeleteFunc(a.Entries(), func(e rig.AuditEntry) bool { return !slices.Contains(e.Deleted, key) })
}

// last needs no wait, as a call's entry is written before its status is sent.
func (a audited) last() rig.AuditEntry {
	all := a.Entries()
	return all[len(all)-1]
}

func TestTheAuditLogSaysWhoDeletedAKey(t *testing.T) {
	a := startAudited(t, "audit", "alice")
	alice, ctx := a.user("alice"), rig.Bounded(t)
	lease, err := a.direct.Grant(ctx, 600)
	require.NoError(t, err)
	for _, key := range []string{"one", "range/1", "range/2", "txn", "txn-range/1", "spared"} {
		rig.Put(t, a.direct, "/alice/"+key, "")
	}
	for _, key := range []string{"leased/1", "leased/2"} {
		rig.Put(t, a.direct, "/alice/"+key, "", clientv3.WithLease(lease.ID))
	}

	rig.Must(t)(alice.Delete(ctx, "/alice/one"))
	rig.Must(t)(alice.Delete(ctx, "/alice/range/", clientv3.WithPrefix()))
	require.Equal(t, []map[string]string{{"key": "/alice/range/", "range_end": "/alice/range0"}}, a.last().Ranges)
	nested := clientv3.OpTxn(nil, []clientv3.Op{clientv3.OpDelete("/alice/txn-range/", clientv3.WithPrefix())}, nil)
	rig.Must(t)(alice.Txn(ctx).If(clientv3.Compare(clientv3.Version("/alice/spared"), "=", 0)).
		Then(clientv3.OpDelete("/alice/spared")).Else(clientv3.OpDelete("/alice/txn"), clientv3.OpDelete("/alice/absent"), nested).Commit())
	rig.Must(t)(alice.Revoke(ctx, lease.ID))
	require.Equal(t, hex(lease.ID), a.last().Lease)

	methods := map[string]string{
		"one": "KV/DeleteRange", "range/1": "KV/DeleteRange", "range/2": "KV/DeleteRange", "txn": "KV/Txn", "txn-range/1": "KV/Txn",
		"leased/1": "Lease/LeaseRevoke", "leased/2": "Lease/LeaseRevoke",
	}
	deletes := a.direct.Watch(ctx, "/alice/", clientv3.WithPrefix(), clientv3.WithRev(1), clientv3.WithFilterPut())
	for len(methods) > 0 {
		for _, event := range (<-deletes).Events {
			key := string(event.Kv.Key)
			blamed := a.blamedFor(key)
			require.Len(t, blamed, 1, key)
			e, name := blamed[0], strings.TrimPrefix(key, "/alice/")
			require.Equal(t, []string{"etcd.audit", "user:alice", "127.0.0.1", methods[name], "OK"}, []string{e.Logger, e.Client, e.RemoteIP, e.Method, e.Code})
			require.Equal(t, event.Kv.ModRevision, e.Revision)
			require.Contains(t, e.Keys, key)
			require.Positive(t, e.Duration)
			require.Equal(t, e.Method == "Lease/LeaseRevoke", e.Unsure)
			delete(methods, name)
		}
	}
	require.Len(t, a.Entries(), 4)
	require.NotContains(t, a.Text(), "spared")
	require.Len(t, a.Entries()[2].Deleted, 2)
}

func TestARevokeIsNotBlamedForTheRevisionBeforeIt(t *testing.T) {
	a := startAudited(t, "audit")
	c, ctx := rig.Client(t, a.Addr), rig.Bounded(t)
	for _, deleter := range []*clientv3.Client{c, a.direct} {
		lease, err := c.Grant(ctx, 600)
		require.NoError(t, err)
		require.Equal(t, hex(lease.ID), a.last().Lease)
		if deleter == c {
			rig.Put(t, c, "k", "", clientv3.WithLease(lease.ID))
		} else {
			rig.Put(t, c, "k", "")
		}
		rig.Must(t)(deleter.Delete(ctx, "k"))
		rig.Must(t)(c.Revoke(ctx, lease.ID))
		require.Equal(t, "Lease/LeaseRevoke", a.last().Method)
		require.Empty(t, a.last().Keys)
	}
}

func TestEntriesAreBoundedAndNameEveryDeletedKey(t *testing.T) {
	const keys = 1500
	a := startAudited(t, "audit\nnamespace /t/")
	c, ctx := rig.Client(t, a.Addr), rig.Bounded(t)
	all := clientv3.OpDelete("", clientv3.WithPrefix())
	for method, remove := range map[string]func(clientv3.LeaseID) (any, error){
		"KV/DeleteRange":    func(clientv3.LeaseID) (any, error) { return c.Do(ctx, all) },
		"KV/Txn":            func(clientv3.LeaseID) (any, error) { return c.Txn(ctx).Then(all).Commit() },
		"Lease/LeaseRevoke": func(id clientv3.LeaseID) (any, error) { return c.Revoke(ctx, id) },
	} {
		lease, err := c.Grant(ctx, 600)
		require.NoError(t, err)
		var want, got []string
		for batch := range keys / 100 {
			var puts []clientv3.Op
			for i := range 100 {
				key := fmt.Sprint(batch, "-", i)
				puts, want = append(puts, clientv3.OpPut(key, "", clientv3.WithLease(lease.ID))), append(want, "/t/"+key)
			}
			rig.Must(t)(c.Txn(ctx).Then(puts...).Commit())
		}
		before := a.Entries()
		rig.Must(t)(remove(lease.ID))
		for _, e := range a.Entries()[len(before):] {
			require.Equal(t, []string{"ip:127.0.0.1", method, "OK"}, []string{e.Client, e.Method, e.Code})
			require.Equal(t, before[len(before)-1].Revision+1, e.Revision)
			require.Equal(t, method == "Lease/LeaseRevoke", e.Unsure)
			require.LessOrEqual(t, max(len(e.Deleted), len(e.Keys)), 1000)
			got = append(got, e.Deleted...)
		}
		require.Equal(t, slices.Sorted(slices.Values(want)), slices.Sorted(slices.Values(got)), method)
	}

	rig.Put(t, c, strings.Repeat("k", 100_000), "")
	require.Less(t, len(a.last().Keys[0]), 600)
}

func TestAuditAllHasEveryCallAndNoSecret(t *testing.T) {
	a := startAudited(t, "audit all\nreads mirror", "alice")
	root, ctx := a.user("root"), rig.Bounded(t)
	require.Equal(t, []string{"Auth/Authenticate", "root"}, []string{a.last().Method, a.last().User})
	rev := rig.Put(t, root, "/alice/k", "secret-value")
	rig.Must(t)(root.Get(ctx, "/alice/k"))
	require.Equal(t, []string{"/alice/k"}, a.last().Keys)
	require.Equal(t, rev, a.last().Revision)
	rig.Must(t)(root.UserAdd(ctx, "carol", "secret-password"))
	rig.Must(t)(root.UserGrantRole(ctx, "carol", "alice"))
	require.Equal(t, []string{"user:root", "carol", "alice"}, []string{a.last().Client, a.last().User, a.last().Role})
	_, err := root.Authenticate(ctx, "secret-typed-as-a-name", "x")
	require.Error(t, err)

	_, err = a.user("alice").Delete(ctx, "/bob/k")
	require.Error(t, err)
	require.Equal(t, []string{"user:alice", "PermissionDenied", "/bob/k"}, []string{a.last().Client, a.last().Code, a.last().Keys[0]})
	rig.Fetch(t, http.MethodPost, "http://"+a.Addr+"/v3/kv/put", `{"key":"anNvbg==","value":"c2VjcmV0"}`, "Authorization", "secret-token")
	require.Equal(t, []string{"KV/Put", "json"}, []string{a.last().Method, a.last().Keys[0]})

	watching, stop := context.WithCancel(a.login(a.Addr, "alice"))
	openWatches(watching, t, rig.Conn(t, a.Addr), "/alice/1", "/alice/2")
	stop()
	rig.Eventually(t, "the stream's entry", func() bool { return a.last().Method == "Watch/Watch" })
	require.Equal(t, []string{"/alice/1", "/alice/2"}, a.last().Keys)

	for _, secret := range []string{"secret", "c2VjcmV0", password} {
		require.NotContains(t, a.Text()+a.Log(), secret)
	}
}

func TestOfCallsThatRaceToDeleteAKeyOnlyOneIsBlamed(t *testing.T) {
	a := startAudited(t, "audit")
	c, ctx := rig.Client(t, a.Addr), rig.Bounded(t)
	for i := range 60 {
		lease, err := c.Grant(ctx, 600)
		require.NoError(t, err)
		key := fmt.Sprint("k", i)
		rig.Put(t, c, key, "", clientv3.WithLease(lease.ID))
		var racing sync.WaitGroup
		racing.Go(func() {
			if i%2 == 0 {
				_, _ = c.Revoke(ctx, lease.ID)
			} else {
				_, _ = v3lockpb.NewLockClient(c.ActiveConnection()).Unlock(ctx, &v3lockpb.UnlockRequest{Key: []byte(key)})
			}
		})
		resp, err := c.Delete(ctx, key)
		require.NoError(t, err)
		racing.Wait()
		blamed := a.blamedFor(key)
		if resp.Deleted == 1 {
			// A revoke cannot tell that it has lost, and its entry says so.
			blamed = slices.DeleteFunc(blamed, func(e rig.AuditEntry) bool { return e.Method == "Lease/LeaseRevoke" && e.Unsure })
		}
		require.Len(t, blamed, 1)
		require.Equal(t, resp.Deleted == 1, blamed[0].Method == "KV/DeleteRange")
	}
}

func TestADeleteIsAuditedThoughItsCallerGivesUp(t *testing.T) {
	a := startAudited(t, "audit")
	relay := rig.NewRelay(t, a.etcd.Addr)
	a.reachBy(relay.Addr)
	c := rig.Client(t, a.Addr)
	rig.Put(t, c, "range/1", "")

	release := relay.Hold(pb.KV_DeleteRange_FullMethodName)
	ctx, giveUp := context.WithCancel(rig.Bounded(t))
	go func() { _, _ = c.Delete(ctx, "range/", clientv3.WithPrefix()) }()
	rig.Eventually(t, "the delete to leave", func() bool { return relay.Calls(pb.KV_DeleteRange_FullMethodName) == 1 })
	giveUp()
	rig.Must(t)(c.Get(rig.Bounded(t), "after the reset, on the same connection"))
	release()
	rig.Eventually(t, "the entry", func() bool { return len(a.blamedFor("range/1")) == 1 })
}

func TestAnUnlockIsNotBlamedForADirectDeleteThatItRaces(t *testing.T) {
	a := startAudited(t, "audit")
	link := rig.NewLink(t, a.etcd.Addr)
	a.reachBy(link.Addr)
	link.SetRoundTrip(10 * time.Millisecond)
	conn, ctx := rig.Conn(t, a.Addr), rig.Bounded(t)
	lease, err := a.direct.Grant(ctx, 600)
	require.NoError(t, err)
	for method, release := range map[string]func(*v3electionpb.LeaderKey) (any, error){
		"Lock/Unlock": func(held *v3electionpb.LeaderKey) (any, error) {
			return v3lockpb.NewLockClient(conn).Unlock(ctx, &v3lockpb.UnlockRequest{Key: held.Key})
		},
		"Election/Resign": func(held *v3electionpb.LeaderKey) (any, error) {
			return v3electionpb.NewElectionClient(conn).Resign(ctx, &v3electionpb.ResignRequest{Leader: held})
		},
	} {
		// The direct delete starts later each time, until it has lost a few races.
		for head, lost := time.Duration(0), 0; lost < 5; head += 500 * time.Microsecond {
			key := fmt.Sprintf("%s %d/%x", method, head, lease.ID)
			held := &v3electionpb.LeaderKey{Key: []byte(key), Lease: int64(lease.ID), Rev: rig.Put(t, a.direct, key, "", clientv3.WithLease(lease.ID))}
			released := make(chan error, 1)
			go func() { _, err := release(held); released <- err }()
			time.Sleep(head)
			direct, err := a.direct.Delete(ctx, key)
			require.NoError(t, err)
			require.NoError(t, <-released)

			require.Equal(t, method, a.last().Method)
			if direct.Deleted == 1 {
				require.Empty(t, a.blamedFor(key))
				continue
			}
			lost++
			require.Equal(t, []rig.AuditEntry{a.last()}, a.blamedFor(key))
			require.Equal(t, held.Rev+1, a.last().Revision)
			require.False(t, a.last().Unsure)
		}
	}
}
