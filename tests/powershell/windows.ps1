# Runs scripts as on Windows, with stand-ins for its Storage module.
#
# The file holds a list of calls. Each has a script, its arguments, and the
# disks, partitions and volumes that it finds. A disk's Path is a plain file.
param([string] $Calls)

# Like the real ones they are functions of a module, to which a script's
# $ErrorActionPreference does not reach. The one that a call names fails.
$null = New-Module {
    function Use-Call($Call, $Changes) {
        $script:call, $script:changes = $Call, $Changes
    }
    function Add-Change([string] $Change) {
        if ($Change.Split(' ')[0] -eq $call.failing) { Write-Error 'Refused' }
        else { $changes.Add($Change) }
    }
    function Get-Disk {
        [CmdletBinding()] param($Number)
        $call.disks | Where-Object { $Number -in $null, $_.Number }
    }
    function Get-Volume { [CmdletBinding()] param() $call.volumes }
    function Get-Partition { [CmdletBinding()] param() $call.partitions }
    function Set-Disk {
        [CmdletBinding()] param($Number, $IsOffline, $IsReadOnly)
        Add-Change "Set-Disk $Number $($PSBoundParameters.Keys -like 'Is*')"
    }
    function Initialize-Disk {
        [CmdletBinding()] param($Number, $PartitionStyle)
        Add-Change "Initialize-Disk $Number $PartitionStyle"
        $call.partitions += @{
            DiskNumber = $Number; PartitionNumber = 1; Type = 'Reserved'
        }
    }
    function New-Partition {
        [CmdletBinding()] param($DiskNumber, [switch] $UseMaximumSize)
        Add-Change "New-Partition $DiskNumber"
        $new = @{ DiskNumber = $DiskNumber; PartitionNumber = 2 }
        $call.partitions += $new
        $new
    }
    function Format-Volume {
        [CmdletBinding()] param($Partition, $FileSystem, [switch] $Confirm)
        $which = $Partition.DiskNumber, $Partition.PartitionNumber
        Add-Change "Format-Volume $which $FileSystem"
    }
    function Set-Partition {
        [CmdletBinding()] param($DiskNumber, $PartitionNumber, $NewDriveLetter)
        Add-Change "Set-Partition $DiskNumber $PartitionNumber $NewDriveLetter"
    }
    function Add-PartitionAccessPath {
        [CmdletBinding()] param($DiskNumber, $PartitionNumber, $AccessPath)
        $which = $DiskNumber, $PartitionNumber
        Add-Change "Add-PartitionAccessPath $which $AccessPath"
    }
}

$all = Get-Content -Raw $Calls | ConvertFrom-Json -AsHashtable
$results = foreach ($call in $all) {
    $changes = [Collections.Generic.List[string]]::new()
    Use-Call $call $changes
    $errors = [IO.StringWriter]::new()
    [Console]::SetError($errors)
    # The mark keeps ConvertFrom-Json from making a date of a word.
    $words = @($call.words | ForEach-Object { $_.Substring(1) })
    $options = $call.options
    $out = & $call.script @words @options
    @{
        code = $LASTEXITCODE; out = $out -join "`n"; err = "$errors"
        changes = $changes
    }
}
ConvertTo-Json -InputObject @($results) -Depth 4 -EscapeHandling EscapeNonAscii
