#!/busybox/sh
# The guest's first process. /folders lists the host's folders to mount, and /command runs the tests.
PATH=/busybox
mount -t proc none /proc
mount -t sysfs none /sys
mount -t devtmpfs none /dev
mkdir /dev/shm
mount -t tmpfs none /dev/shm
mount -t tmpfs none /tmp
ip link set lo up
for module in /modules/*; do insmod "$module"; done

number=0
while read -r folder; do
    mkdir -p "$folder"
    mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 "host$number" "$folder"
    number=$((number + 1))
done < /folders

echo "Linux $(uname -r)"
PATH=/usr/sbin:/usr/bin /busybox/sh /command
echo "The tests ended with status $?"
poweroff -f
