// Package audit logs who did what. It has two stages. Log stands before all that refuse calls, and
// writes an entry as each ends. Witness stands after them, and learns what a call has done.
package audit

import (
	"context"
	"strconv"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
)

// Log is the first of the two stages.
type Log struct {
	To *zap.Logger
	// All is whether calls are logged that cannot change the cluster.
	All bool
}

// Concerns leaves out the streams that are never logged. Whether another call writes may depend on
// its request.
func (s Log) Concerns(m *call.Method) bool {
	return s.All || m.Shape == call.Unary || !m.Has(call.Harmless)
}

type recordKey struct{}

// Handle logs a stream when that ends, long after it has returned.
func (s Log) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	r := new(record)
	c.AlsoOnWatch(r.name)
	c.Stream.Defer(func(st *status.Status) {
		if c.Writes || s.All {
			s.write(c, r, st)
		}
	})
	return next(context.WithValue(ctx, recordKey{}, r), c)
}

// A record becomes one entry of the audit log when its call ends. It is given keys, and never a
// value, a password or a token.
type record struct {
	// revision is that of the last reply.
	revision int64
	// granted is the ID of a new lease.
	granted int64

	keys, deleted keyList
	ranges        rangeList
	// described says that the keys are those of the steps that ran, and unnamed that those have
	// deleted keys which they do not name.
	described, unnamed bool
	// incomplete says that keys were deleted which could not be looked up.
	incomplete bool
}

// name takes a nil key for none.
func (r *record) name(key, end []byte) {
	if key != nil && r.keys.add(key) && len(end) > 0 {
		r.ranges.add(key, end)
	}
}

// nameAll takes a request, or a step of one.
func (r *record) nameAll(req proto.Message) {
	for t := range call.Touches(req) {
		if t.Reads() || t.Writes() {
			r.name(t.Key(), t.End())
		}
	}
}

func (s Log) write(c *call.Call, r *record, st *status.Status) {
	if !r.described {
		r.nameAll(c.Message)
	}
	fields := []zap.Field{
		zap.String("client", string(c.Account.Name())), zap.String("remote_ip", c.Caller.IP), zap.String("method", c.Method.Name),
		zap.Array("keys", &r.keys), zap.Stringer("code", st.Code()), zap.Int64("revision", r.revision), zap.Duration("duration", time.Since(c.Began)),
	}
	if len(r.ranges) > 0 {
		fields = append(fields, zap.Array("ranges", r.ranges))
	}
	if len(r.deleted.keys) > 0 {
		fields = append(fields, zap.Array("deleted", &r.deleted))
	}
	if r.incomplete || c.Message == nil && !c.Small() || r.keys.cut || r.deleted.cut {
		fields = append(fields, zap.Bool("truncated", true))
	}
	s.To.Info("call", append(fields, r.subjects(c.Message, st)...)...)
}

// subjects returns the lease, user and role that a call was about.
func (r *record) subjects(req proto.Message, st *status.Status) (fields []zap.Field) {
	text := func(name, value string) { fields = append(fields, zap.String(name, cutKey([]byte(value)))) }
	lease := func(id int64) { text("lease", strconv.FormatUint(uint64(id), 16)) }
	switch req := req.(type) {
	case *pb.LeaseGrantRequest:
		if r.granted != 0 {
			lease(r.granted)
		}
	case *pb.LeaseRevokeRequest:
		lease(req.ID)
	case *pb.AuthenticateRequest:
		// The name in a login that failed may be a password in the wrong box.
		if st.Code() == codes.OK {
			text("user", req.Name)
		}
	case *pb.AuthUserAddRequest, *pb.AuthUserDeleteRequest, *pb.AuthUserChangePasswordRequest:
		text("user", req.(interface{ GetName() string }).GetName())
	case *pb.AuthUserGrantRoleRequest:
		text("user", req.User)
		text("role", req.Role)
	case *pb.AuthUserRevokeRoleRequest:
		text("user", req.Name)
		text("role", req.Role)
	case *pb.AuthRoleAddRequest, *pb.AuthRoleGrantPermissionRequest:
		text("role", req.(interface{ GetName() string }).GetName())
	case *pb.AuthRoleDeleteRequest, *pb.AuthRoleRevokePermissionRequest:
		text("role", req.(interface{ GetRole() string }).GetRole())
	}
	return fields
}

// An entry lists at most maxAuditKeys keys, of up to maxAuditKey bytes each.
const (
	maxAuditKeys = 1000
	maxAuditKey  = 512
)

func cutKey(key []byte) string {
	if len(key) > maxAuditKey {
		return keyspace.Text(key[:maxAuditKey]).String() + "…"
	}
	return keyspace.Text(key).String()
}

// A keyList has each key once, in order of arrival.
type keyList struct {
	keys []string
	has  map[string]struct{}
	cut  bool
}

// add reports whether the list has the key now.
func (l *keyList) add(key []byte) bool {
	text := cutKey(key)
	if _, known := l.has[text]; known {
		return true
	}
	if l.cut = len(l.keys) == maxAuditKeys; l.cut {
		return false
	}
	if l.has == nil {
		l.has = map[string]struct{}{}
	}
	l.keys, l.has[text] = append(l.keys, text), struct{}{}
	return true
}

func (l *keyList) MarshalLogArray(out zapcore.ArrayEncoder) error {
	for _, key := range l.keys {
		out.AppendString(key)
	}
	return nil
}

type auditRange struct{ key, end string }

type rangeList []auditRange

func (l *rangeList) add(key, end []byte) {
	if len(*l) < maxAuditKeys {
		*l = append(*l, auditRange{cutKey(key), cutKey(end)})
	}
}

func (l rangeList) MarshalLogArray(out zapcore.ArrayEncoder) error {
	for _, r := range l {
		if err := out.AppendObject(r); err != nil {
			return err
		}
	}
	return nil
}

func (r auditRange) MarshalLogObject(out zapcore.ObjectEncoder) error {
	out.AddString("key", r.key)
	out.AddString("range_end", r.end)
	return nil
}
