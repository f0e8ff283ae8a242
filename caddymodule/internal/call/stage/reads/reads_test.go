package reads

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"time"

	"github.com/coreos/go-semver/semver"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/calltest"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// A fake is a mirror of /m/ with one key, and all that the stage asks of etcd.
type fake struct {
	fault, denial, readErr error
	old                    bool
	currentAt              time.Time
}

func (f *fake) Covers(key, _ []byte) bool                                         { return bytes.HasPrefix(key, []byte("/m/")) }
func (f *fake) View(context.Context) (*fake, error)                               { return f, nil }
func (f *fake) StaleView() (*fake, time.Time, error)                              { return f, f.currentAt, nil }
func (f *fake) Fault() error                                                      { return f.fault }
func (f *fake) ReleaseBefore(semver.Version) bool                                 { return f.old }
func (f *fake) Try(context.Context, upstream.Credential, []byte, []byte) error    { return f.denial }
func (f *fake) Answers(context.Context, upstream.Credential, []byte, []byte) bool { return false }
func (f *fake) WasAllowed(upstream.Credential, []byte, []byte, time.Time) bool {
	return f.denial == nil
}

func (f *fake) Range(_ context.Context, req *pb.RangeRequest) (*pb.RangeResponse, error) {
	row := &mvccpb.KeyValue{Key: req.Key, Value: []byte("mirror"), Lease: 7}
	if req.KeysOnly {
		row = &mvccpb.KeyValue{Key: req.Key}
	}
	return &pb.RangeResponse{Header: &pb.ResponseHeader{Revision: 5}, Kvs: []*mvccpb.KeyValue{row}, Count: 1}, f.readErr
}

func (f *fake) Scan(ctx context.Context, req *pb.RangeRequest, visit func([]*mvccpb.KeyValue) bool) (*pb.RangeResponse, error) {
	resp, err := f.Range(ctx, req)
	visit(resp.Kvs)
	resp.Kvs = nil
	return resp, err
}

func (f *fake) get(t *testing.T, req *pb.RangeRequest) *mvccpb.KeyValue {
	etcd := calltest.Answers(&pb.RangeResponse{Kvs: []*mvccpb.KeyValue{{Value: []byte("etcd")}}})
	stage := &Stage[*fake]{Mirror: f, Rights: f, Upstream: f, Fault: f.Fault, StaleFor: time.Minute}
	resp, err := pb.NewKVClient(new(calltest.Bench).Conn(etcd, stage)).Range(t.Context(), req)
	require.NoError(t, err)
	return resp.Kvs[0]
}

func TestWhateverIsInDoubtGoesToEtcd(t *testing.T) {
	key, lost := []byte("/m/k"), errors.New("lost")
	for name, c := range map[string]struct {
		fake
		req  *pb.RangeRequest
		want string
	}{
		"a plain read":           {fake{}, &pb.RangeRequest{Key: key}, "mirror"},
		"a sorted one":           {fake{}, &pb.RangeRequest{Key: key, SortTarget: pb.RangeRequest_MOD}, "mirror"},
		"a key that it lacks":    {fake{}, &pb.RangeRequest{Key: []byte("/other")}, "etcd"},
		"an unknown order":       {fake{}, &pb.RangeRequest{Key: key, SortOrder: 9}, "etcd"},
		"a tier's question":      {fake{}, &pb.RangeRequest{Key: key, Revision: upstream.ImpossibleRevision}, "etcd"},
		"a denied caller":        {fake{denial: rpctypes.ErrGRPCPermissionDenied}, &pb.RangeRequest{Key: key, Serializable: true}, "etcd"},
		"a replaced store":       {fake{readErr: mirror.ErrNoAnswer}, &pb.RangeRequest{Key: key}, "etcd"},
		"etcd is lost":           {fake{fault: lost, currentAt: time.Now()}, &pb.RangeRequest{Key: key}, "etcd"},
		"stale will do":          {fake{fault: lost, currentAt: time.Now()}, &pb.RangeRequest{Key: key, Serializable: true}, "mirror"},
		"stale for far too long": {fake{fault: lost, currentAt: time.Now().Add(-time.Hour)}, &pb.RangeRequest{Key: key, Serializable: true}, "etcd"},
	} {
		require.Equal(t, c.want, string(c.get(t, c.req).Value), name)
	}
}

func TestKeysOnlyHasLeasesBehindAnOlderEtcd(t *testing.T) {
	for old, lease := range map[bool]int64{true: 7, false: 0} {
		row := (&fake{old: old}).get(t, &pb.RangeRequest{Key: []byte("/m/k"), KeysOnly: true})
		require.Equal(t, lease, row.Lease)
		require.Empty(t, row.Value)
	}
}
