package api

import (
	"strconv"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
)

// An AuditLevel says which calls are logged.
type AuditLevel uint8

// The levels.
const (
	AuditNothing AuditLevel = iota
	AuditWrites
	AuditAll
)

// A record becomes one entry of the audit log when its call ends. It is given keys, and never a
// value, a password or a token.
type record struct {
	remoteIP string
	// floor is the highest revision known before the call. Any that it makes is higher.
	floor int64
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

// Request is told of each on a watch stream.
func (r *record) Request(key, end []byte) {
	if key != nil {
		r.name(touch{key: key, end: end})
	}
}

func (r *record) name(t touch) {
	if r.keys.add(t.key) && len(t.end) > 0 {
		r.ranges.add(t.key, t.end)
	}
}

// audit writes the entry of a call that has ended.
func (h *Handler) audit(op *operation, st *status.Status) {
	if !op.writes && h.opts.Audit != AuditAll {
		return
	}
	r, took := op.record, time.Since(op.began)
	if !r.described {
		for t := range touches(op.message) {
			r.name(t)
		}
	}
	h.findDeleted(op)
	fields := []zap.Field{
		zap.String("client", string(op.client.Name())), zap.String("remote_ip", r.remoteIP), zap.String("method", op.method.name),
		zap.Array("keys", &r.keys), zap.Stringer("code", st.Code()), zap.Int64("revision", op.revision), zap.Duration("duration", took),
	}
	if len(r.ranges) > 0 {
		fields = append(fields, zap.Array("ranges", r.ranges))
	}
	if len(r.deleted.keys) > 0 {
		fields = append(fields, zap.Array("deleted", &r.deleted))
	}
	if r.incomplete || op.message == nil && op.parts > 0 || r.keys.cut || r.deleted.cut {
		fields = append(fields, zap.Bool("truncated", true))
	}
	h.opts.AuditLog.Info("call", append(fields, subjects(op, st)...)...)
}

// subjects returns the lease, user and role that a call was about.
func subjects(op *operation, st *status.Status) (fields []zap.Field) {
	text := func(name, value string) { fields = append(fields, zap.String(name, cutKey([]byte(value)))) }
	lease := func(id int64) { text("lease", strconv.FormatUint(uint64(id), 16)) }
	switch req := op.message.(type) {
	case *pb.LeaseGrantRequest:
		if op.record.granted != 0 {
			lease(op.record.granted)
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
