package lease

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// OwnerPrefix and a lease's ID in 16 hex digits make its owner key. While the lease
// lives, the key is not attached to it, as etcd would then ask every renewer for the
// right to write the key.
const OwnerPrefix = "/_etcd/leases/"

const ownerFormat = 1

// ownerValue is the stored format. No proxy of this release reads it: what fences is the
// key's revision, and what marks a lease as expired is that its key is attached to it.
type ownerValue struct {
	Format  int    `json:"format"`
	Owner   string `json:"owner"`
	Expired bool   `json:"expired,omitempty"`
}

func ownerKey(id int64) string { return fmt.Sprintf("%s%016x", OwnerPrefix, uint64(id)) }

// expired does not go by the value, which anybody can forge who may write the key. To attach a key
// to a lease, etcd asks for the same rights as to revoke that lease.
func expired(kv *mvccpb.KeyValue) bool {
	return kv.Lease != 0 && string(kv.Key) == ownerKey(kv.Lease)
}

// An etcdLedger is the ledger on a real cluster, with the proxy's own credential.
type etcdLedger struct {
	up     *upstream.Upstream
	mirror *mirror.Mirror
	owner  string
}

func (l etcdLedger) leases() pb.LeaseClient { return pb.NewLeaseClient(l.up.Own()) }

func (l etcdLedger) reachable() bool { return l.up.Fault() == nil }

func (l etcdLedger) read(ctx context.Context, id int64) (record, error) {
	resp, err := l.mirror.Read(ctx, &pb.RangeRequest{Key: []byte(ownerKey(id))})
	if err != nil && errors.Is(l.up.Fault(), upstream.ErrStopped) {
		return record{}, upstream.ErrStopped
	} else if err != nil {
		return record{}, needs(err, ownerRights)
	}
	rec := record{term: resp.Header.GetRaftTerm()}
	if len(resp.Kvs) > 0 {
		rec.rev, rec.expired = resp.Kvs[0].ModRevision, expired(resp.Kvs[0])
	}
	return rec, nil
}

func (l etcdLedger) swap(ctx context.Context, id, rev int64, expired bool) (int64, error) {
	value, _ := json.Marshal(ownerValue{ownerFormat, l.owner, expired}) // Plain values cannot fail.
	if !expired {
		return l.change(ctx, id, rev, clientv3.OpPut(ownerKey(id), string(value)), ownerRights)
	}
	attach := clientv3.OpPut(ownerKey(id), string(value), clientv3.WithLease(clientv3.LeaseID(id)))
	return l.change(ctx, id, rev, attach, revokeRights(id))
}

func (l etcdLedger) remove(ctx context.Context, id, rev int64) error {
	_, err := l.change(ctx, id, rev, clientv3.OpDelete(ownerKey(id)), ownerRights)
	return err
}

func (l etcdLedger) change(ctx context.Context, id, rev int64, op clientv3.Op, rights string) (int64, error) {
	resp, err := l.up.KV().Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(ownerKey(id)), "=", rev)).Then(op).Commit()
	switch {
	case upstream.Is(err, rpctypes.ErrGRPCNoSpace):
		return 0, errFull
	case upstream.Is(err, rpctypes.ErrGRPCLeaseNotFound):
		return 0, nil
	case err != nil || !resp.Succeeded:
		return 0, needs(err, rights)
	}
	return resp.Header.Revision, nil
}

func (l etcdLedger) countdown(ctx context.Context, id int64) (reading, error) {
	asked := time.Now()
	resp, err := l.leases().LeaseTimeToLive(ctx, &pb.LeaseTimeToLiveRequest{ID: id})
	if err != nil {
		return reading{}, err
	}
	// A lease that is overdue has a negative time to live too, but still its TTL.
	r := reading{ttl: time.Duration(resp.GrantedTTL) * time.Second, asked: asked, answered: time.Now()}
	// A leader that is stepping down answers "for ever", which belongs to no term.
	if resp.TTL < clientv3.MaxLeaseTTL {
		r.left, r.term = time.Duration(resp.TTL)*time.Second, resp.Header.GetRaftTerm()
	}
	return r, nil
}

func (l etcdLedger) revoke(ctx context.Context, id int64) error {
	_, err := l.leases().LeaseRevoke(ctx, &pb.LeaseRevokeRequest{ID: id})
	if upstream.Is(err, rpctypes.ErrGRPCLeaseNotFound) {
		return nil
	}
	return needs(err, revokeRights(id))
}

const ownerRights = "readwrite on --prefix " + OwnerPrefix

func revokeRights(id int64) string {
	return fmt.Sprintf("write on the keys of lease %016x, and %s", uint64(id), ownerRights)
}

// needs turns a refusal into advice.
func needs(err error, permission string) error {
	if upstream.Denied(err) {
		return fmt.Errorf("%w: for strict leases, grant it a role with %s", upstream.ErrCredential, permission)
	}
	return err
}
